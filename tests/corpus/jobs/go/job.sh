"$TESTBED_TOOLS/languages/bin/go" build -buildvcs=false -o miner miner.go
./miner "$1"
