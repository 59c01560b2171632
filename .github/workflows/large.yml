name: Large tests

on:
  schedule:
    - cron: "43 2 * * 0"
  workflow_dispatch:

permissions:
  contents: read

concurrency: large

jobs:
  large:
    runs-on: ubuntu-latest
    timeout-minutes: 300
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - uses: mamba-org/setup-micromamba@v2
      - name: Free disk space for the images
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet /opt/ghc
      # The tests start a Docker daemon of their own, which takes root.
      - run: sudo env "PATH=$PATH" .ci/large
