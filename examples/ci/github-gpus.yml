# Runs one job for each cell of ./envbuild.toml, on a self-hosted runner whose label is the cell's
# GPU, such as "Tesla T4". Save this as .github/workflows/certify.yml, and set the repository
# variable ENVBUILD_PACKAGE to the location that pip installs envbuild from, such as a git URL.
name: Certify on GPUs

# Do not run this on pull requests, because anyone could then run code on your machines.
on:
  push:
    branches: [main]
  workflow_dispatch:

permissions:
  contents: read

env:
  ENVBUILD_PACKAGE: ${{ vars.ENVBUILD_PACKAGE }}

jobs:
  plan:
    runs-on: ubuntu-latest
    outputs:
      matrix: ${{ steps.plan.outputs.matrix }}
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: pip install "${ENVBUILD_PACKAGE:?set this repository variable}"
      - id: plan
        run: |
          matrix=$(envbuild certify --github-matrix)
          echo "matrix=$matrix" >> "$GITHUB_OUTPUT"

  cell:
    needs: plan
    name: ${{ matrix.id }}
    runs-on: [self-hosted, "${{ matrix.gpu }}"]
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix: ${{ fromJSON(needs.plan.outputs.matrix) }}
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: pip install "${ENVBUILD_PACKAGE:?set this repository variable}"
      - run: envbuild certify --cell "$CELL" --require gpu -o results
        env:
          CELL: ${{ matrix.id }}
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: results-${{ matrix.id }}
          path: results
          overwrite: true

  report:
    needs: cell
    if: ${{ !cancelled() }}
    runs-on: ubuntu-latest
    steps:
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: pip install "${ENVBUILD_PACKAGE:?set this repository variable}"
      - uses: actions/download-artifact@v4
        with:
          pattern: results-*
          path: results
      - run: envbuild report results --format markdown --check >> "$GITHUB_STEP_SUMMARY"
