# Certifies ./envbuild.toml in three shards. Save it as .github/workflows/certify.yml, and set the
# repository variable ENVBUILD_PACKAGE to what pip installs envbuild from, such as a git URL.
# GitHub's standard runners have no GPU, so cells reach the level cpu there.
name: Certify

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

env:
  ENVBUILD_PACKAGE: ${{ vars.ENVBUILD_PACKAGE }}

jobs:
  shard:
    runs-on: ubuntu-latest
    timeout-minutes: 120
    strategy:
      fail-fast: false
      matrix:
        shard: [1, 2, 3]
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: pip install "${ENVBUILD_PACKAGE:?set this repository variable}"
      - run: envbuild certify --shard "$SHARD" --min-free 1GB -o results
        env:
          SHARD: ${{ matrix.shard }}/${{ strategy.job-total }}
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: results-${{ matrix.shard }}
          path: results
          overwrite: true

  report:
    needs: shard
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
      - run: envbuild report results -o report.html
      - uses: actions/upload-artifact@v4
        with:
          name: report
          path: report.html
          overwrite: true
      # --check also fails the job if a shard's results are missing.
      - run: envbuild report results --format markdown --check >> "$GITHUB_STEP_SUMMARY"
