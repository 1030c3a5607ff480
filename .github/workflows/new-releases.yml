name: new releases
on:
  schedule:
    - cron: "17 4 * * 1"
  workflow_dispatch:
permissions:
  contents: read
jobs:
  matrix:
    runs-on: ubuntu-latest
    timeout-minutes: 180
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: Make room for two builds of torch
        run: sudo rm -rf /usr/share/dotnet /usr/local/lib/android /opt/ghc
      - run: make matrix-add
      - run: make matrix
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: results
          path: |
            matrix/stacks.txt
            matrix/results
            docs
            README.md
