"$TESTBED_TOOLS/languages/bin/node" sieve.js "$1"
