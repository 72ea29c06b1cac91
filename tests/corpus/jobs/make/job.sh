make --silent --jobs=2 COUNT=$((150 * $1))
./sum
