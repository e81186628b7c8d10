# Builds Chunkpoint from this folder, without root:  conda env create -f environment.yml
name: chunkpoint
channels: [conda-forge, nodefaults]
dependencies:
  - python
  - numpy
  - pip
  - binutils
  - c-compiler
  - cmake
  - ninja
  - pkg-config
  - expat
  - jansson
  - libcurl
  - libsqlite
  - openssl
  - xxhash
  - zlib
  - zstd
  # The GPU module takes only their headers.
  - cuda-crt
  - cuda-cudart-dev
  - nccl
  - pip: [.]
