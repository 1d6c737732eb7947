# Checked with actionlint. It has not yet run on GitHub.
name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  linux:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      # `make test-services` installs its servers with micromamba, and with the runner's own npm.
      - uses: mamba-org/setup-micromamba@v2
      - run: .ci/run
        env:
          SHARDMILL_CORPUS: "" # The runner has no corpus of public files.

  macos:
    runs-on: macos-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: make test
