# Counts the k-mers of made-up reads, sample by sample, the way that sequencing scripts do.
scratch=$(mktemp -d)
mkfifo "$scratch/counts"

reads() {
    awk -v seed="$1" 'BEGIN {
        for (read = 0; read < 6000; read++) {
            for (base = 0; base < 40; base++) {
                seed = seed * 16807 % 2147483647
                printf "%s", substr("ACGT", seed % 4 + 1, 1)
            }
            print ""
        }
    }'
}

kmers() {
    awk '{ for (at = 1; at <= length($0) - 7; at += 2) print substr($0, at, 8) }'
}

samples=$((30 * $1))
for sample in $(seq "$samples"); do
    reads "$sample" | gzip -n >"$scratch/$sample.gz"
    gzip -n <"$scratch/counts" >"counts-$sample.gz" &
    zcat "$scratch/$sample.gz" | kmers | sort --buffer-size=1M | uniq -c | tee "$scratch/counts" |
        sort -k1,1nr -k2 | sed -n "1,3s/^/$sample/p"
    wait $!
done | while read -r sample count kmer; do
    printf '%s\t%s\t%s\n' "$sample" "$kmer" "$count" >&3
    echo "sample $sample has $kmer $count times"
done 3>top.tsv

sha256sum < <(seq -f "$scratch/%g.gz" "$samples" | xargs zcat)
rm -r "$scratch"
