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
    timeout-minutes: 300
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: Make room for several builds of torch
        run: sudo rm -rf /usr/share/dotnet /usr/local/lib/android /opt/ghc
      - run: make new-releases
      - name: Test the newest stack, whatever the evidence says
        if: ${{ !cancelled() }}
        run: .ci/run
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: results
          path: |
            matrix/stacks.txt
            matrix/results
            matrix/crashes.json
            vlfix/_engine/stack.py
            vlfix/_advice/measured.json
            docs
            README.md
