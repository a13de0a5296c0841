name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  ci:
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0 # The API check and otelbatch's go.mod name earlier commits.
      - uses: actions/setup-go@v5
        with:
          go-version-file: go.mod
          cache-dependency-path: "**/go.sum"
      - uses: mamba-org/setup-micromamba@v2
        with:
          micromamba-binary-path: ${{ runner.temp }}/bin/micromamba
          init-shell: none
      - name: Install redis-server and haproxy
        run: sudo apt-get update -qq && sudo apt-get install -y -qq redis-server haproxy
      - name: Lint and test
        run: PATH="$RUNNER_TEMP/bin:$PATH" bash .ci/run
