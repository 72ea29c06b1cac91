PATH=$(echo /usr/lib/postgresql/*/bin):$PATH
export PGDATA=$PWD/cluster PGHOST=$PWD PGDATABASE=postgres
initdb --no-sync --auth=trust >/dev/null
pg_ctl --silent --log=server.log -o "-k $PWD -c listen_addresses= -c shared_memory_type=sysv" start
psql --quiet --no-align --tuples-only --set=ON_ERROR_STOP=1 --set=size="$1" --file=ledger.sql
pg_ctl --silent stop
pg_controldata | grep state
