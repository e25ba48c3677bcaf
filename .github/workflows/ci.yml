name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    container:
      # Debian 12 has the rdma-core that the bindings come from, so they are compared exactly.
      # The compiler is pinned because a new clippy brings new warnings.
      image: rust:1.95-bookworm
      # Tests make network namespaces, and leave orphans that need an init to reap them.
      options: --privileged --init
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - run: .ci/run
