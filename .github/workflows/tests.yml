# The README's test command on each platform. This workflow has not run yet.
name: tests
on: [push, pull_request]

jobs:
  tests:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, ubuntu-24.04-arm, windows-latest, macos-latest]
        python: ["3.11", "3.15"]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - if: runner.os != 'Windows'
        run: ./run-tests
      - if: runner.os == 'Windows'
        shell: cmd
        run: |
          python -m venv .venv && .venv\Scripts\pip install -e ".[test]" && .venv\Scripts\pytest -n auto
