name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  test:
    name: ${{ matrix.pytorch }} PyTorch
    strategy:
      fail-fast: false
      # Each PyTorch takes over 6 GB, and a hosted runner promises 14 GB, so each has its own.
      matrix:
        pytorch: [newest, oldest]
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    container:
      # In this image .ci/run is root, Debian's chromium is no snap, and clippy's lints stay put.
      image: rust:1.95-bookworm
      # The jobs leave orphans to be reaped, share tensors through /dev/shm, and call pidfd_getfd.
      options: --init --shm-size 2g --cap-add SYS_PTRACE
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      # The runner's HOME belongs to another user, so vramscope would not trust a cache in it.
      # On the checkout's own mount, uv links PyTorch out of its cache and needs no second copy.
      - run: HOME=/root UV_CACHE_DIR="$(dirname "$PWD")/uv-cache" .ci/run "$PART"
        env:
          PART: ${{ matrix.pytorch }}
