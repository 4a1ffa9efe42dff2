name: checks

on:
  push:
    branches: [main]
  pull_request:
  schedule:
    - cron: "17 3 * * *"

permissions:
  contents: read

jobs:
  checks:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v4
      - uses: mamba-org/setup-micromamba@v2
      # The tests of launchers make network namespaces, which needs root.
      - run: sudo env "PATH=$PATH" CI=true .ci/run ${{ github.event_name == 'schedule' && 'all' || '' }}
