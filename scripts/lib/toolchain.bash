# shellcheck shell=bash
# Where scripts/install-packages puts the GCC and the Node.js that Debian 12 lacks, if the machine's own are too old.

export GCC_PREFIX=/opt/gcc-16 NODE_PREFIX=/opt/node-26
export PATH="$NODE_PREFIX/bin:$PATH"
