name: CI

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 120
    # Only Debian 12 on x86-64 runs every stage. The image has no nvcc, so no kernel is compiled.
    container:
      image: debian:12
      # The lab makes network namespaces and mounts, and tests need orphans to be reaped.
      options: --privileged --init
    steps:
      # Without git, the checkout is a plain archive, and the lint stage asks git for the files.
      - name: Install git
        run: |
          apt-get update -qq
          apt-get install -y -qq --no-install-recommends ca-certificates git
          git config --system --add safe.directory "$GITHUB_WORKSPACE"
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - name: Test
        run: .ci/run
      - name: Keep the tests' logs
        if: failure()
        uses: actions/upload-artifact@v4
        with:
          name: test-logs
          path: build*/Testing/Temporary/LastTest.log
