CREATE TABLE ledger (id serial PRIMARY KEY, account int, amount bigint);
CREATE INDEX ON ledger (account);
SELECT format($$
    INSERT INTO ledger (account, amount)
        SELECT n %% 97, hashint8(n * %1$s) %% 1000 FROM generate_series(1, 2000) AS n;
    UPDATE ledger SET amount = amount + 1 WHERE account = %1$s %% 97;
    SELECT %1$s, count(*), sum(amount) FROM ledger WHERE account = %1$s %% 97
$$, round) FROM generate_series(1, 300 * :size) AS round \gexec
SELECT count(*), max(id), sum(amount) FROM ledger;
