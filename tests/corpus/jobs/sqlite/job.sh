for ((round = 1; round <= 600 * $1; round++)); do
    echo "WITH RECURSIVE c(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM c WHERE n < 2000)
        INSERT INTO t SELECT $round, (n * n * $round) % 1009 FROM c;
        SELECT $round, sum(v) FROM t WHERE v = $round % 1009;"
done | sqlite3 -bail -cmd 'PRAGMA journal_mode = WAL' \
    -cmd 'CREATE TABLE t (round, v); CREATE INDEX i ON t (v)' data.db
sqlite3 data.db 'PRAGMA integrity_check; SELECT count(*), sum(v) FROM t'
