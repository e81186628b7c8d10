/* The schema. Tables start with an underscore and are private; docs/catalog.md describes the views.
 *
 * Every column of a view is a plain column of a table, because only those carry a declared type,
 * which DuckDB needs. Every change made by apply.c finds its rows through an index. */
#include "catalog/schema.h"

#include <stdio.h>
#include <xxhash.h>

const char schema_view_names[] =
    "checkpoints, metrics, best, tags, runs, policies, attachments, nans";

static const char schema[] =
    "CREATE TABLE _position(number INTEGER NOT NULL, checksum BLOB NOT NULL);\n"
    "INSERT INTO _position VALUES(0, zeroblob(16));\n"

    "CREATE TABLE _checkpoints(serial INTEGER PRIMARY KEY, id TEXT NOT NULL UNIQUE,"
    " run TEXT NOT NULL, step INTEGER, generation INTEGER, state TEXT NOT NULL, created_at TEXT,"
    " removed_at TEXT, logical_bytes INTEGER, new_bytes INTEGER, world_size INTEGER, parent TEXT,"
    " base TEXT, attachment TEXT, save TEXT, revision INTEGER, nan_count INTEGER, live INTEGER,"
    " is_indexed INTEGER NOT NULL DEFAULT 0);\n"
    "CREATE INDEX _checkpoints_in_order ON _checkpoints(run, generation, step, revision);\n"
    "CREATE INDEX _checkpoints_unindexed ON _checkpoints(created_at)"
    " WHERE is_indexed = 0 AND state <> 'removed';\n"

    /* Apart from the row, which changes, since metadata can run to megabytes. */
    "CREATE TABLE _metadata(checkpoint INTEGER PRIMARY KEY, metadata TEXT);\n"
    "CREATE TABLE _scrubbed(checkpoint INTEGER PRIMARY KEY, metadata TEXT);\n"
    "CREATE TABLE _metrics(checkpoint INTEGER, name TEXT, value REAL, bits INTEGER,"
    " PRIMARY KEY(checkpoint, name)) WITHOUT ROWID;\n"

    "CREATE TABLE _nans(checkpoint INTEGER, tensor TEXT, PRIMARY KEY(checkpoint, tensor))"
    " WITHOUT ROWID;\n"

    "CREATE TABLE _runs(name TEXT PRIMARY KEY, generation INTEGER) WITHOUT ROWID;\n"
    "CREATE TABLE _tags(run TEXT, name TEXT, id TEXT, PRIMARY KEY(run, name)) WITHOUT ROWID;\n"
    "CREATE TABLE _rules(run TEXT, rule TEXT);\n"
    "CREATE INDEX _rules_by_run ON _rules(run);\n"
    "CREATE TABLE _best(run TEXT, metric TEXT, mode TEXT, rank INTEGER, id TEXT, value REAL,"
    " PRIMARY KEY(run, metric, mode, rank)) WITHOUT ROWID;\n"

    /* A pack is as old as the first checkpoint that uses it. One that none uses is hidden, until
     * chunks.c sweeps it away. */
    "CREATE TABLE _packs(serial INTEGER PRIMARY KEY, name BLOB NOT NULL UNIQUE, created_at TEXT);\n"
    "CREATE TABLE _uses(checkpoint INTEGER, pack INTEGER, PRIMARY KEY(checkpoint, pack))"
    " WITHOUT ROWID;\n"
    "CREATE INDEX _uses_by_pack ON _uses(pack);\n"
    "CREATE TABLE _chunks(checksum BLOB, id BLOB, pack INTEGER, start INTEGER,"
    " stored_size INTEGER, codec INTEGER, seal INTEGER,"
    " PRIMARY KEY(checksum, id, pack, start)) WITHOUT ROWID;\n"
    /* The rows of _chunks that the last sweep kept, and those added since. */
    "CREATE TABLE _tally(kept INTEGER NOT NULL, added INTEGER NOT NULL);\n"
    "INSERT INTO _tally VALUES(0, 0);\n"

    "CREATE TRIGGER _forget_uses AFTER UPDATE OF state, save ON _checkpoints"
    " WHEN new.state = 'removed' OR new.save IS NOT old.save BEGIN"
    " DELETE FROM _uses WHERE checkpoint = old.serial;"
    " UPDATE _checkpoints SET is_indexed = 0 WHERE serial = old.serial; END;\n"

    "CREATE VIEW checkpoints AS SELECT id, run, step, state, created_at, logical_bytes, new_bytes,"
    " metadata, generation, parent, base, removed_at, world_size, revision, nan_count"
    " FROM _checkpoints LEFT JOIN _metadata ON checkpoint = serial WHERE attachment IS NULL;\n"
    "CREATE VIEW metrics AS SELECT run, step, name, value, id, bits, live"
    " FROM _checkpoints JOIN _metrics ON checkpoint = serial WHERE attachment IS NULL;\n"
    "CREATE VIEW nans AS SELECT run, step, tensor, id, live"
    " FROM _checkpoints JOIN _nans ON checkpoint = serial WHERE attachment IS NULL;\n"
    "CREATE VIEW best AS SELECT b.run AS run, metric, rank, step, value, mode, id"
    " FROM _best b JOIN _checkpoints USING (id);\n"
    "CREATE VIEW tags AS SELECT t.run AS run, name, step, id"
    " FROM _tags t JOIN _checkpoints USING (id);\n"
    "CREATE VIEW runs AS SELECT name, r.generation AS generation, step AS latest_step,"
    " id AS latest_id FROM _runs r LEFT JOIN _checkpoints ON serial ="
    " (SELECT serial FROM _checkpoints WHERE run = r.name AND state = 'live'"
    " AND attachment IS NULL ORDER BY generation DESC, step DESC, revision DESC LIMIT 1);\n"
    "CREATE VIEW policies AS SELECT run, rule FROM _rules;\n"
    "CREATE VIEW attachments AS SELECT a.run AS run, c.step AS step, a.attachment AS name,"
    " c.id AS id, a.state AS state, a.created_at AS created_at, a.logical_bytes AS logical_bytes"
    " FROM _checkpoints a JOIN _checkpoints c ON c.id = a.parent"
    " WHERE a.attachment IS NOT NULL AND a.state <> 'removed';\n";

/* Any change to the text above is a new version. There are no migrations: the log rebuilds it. */
static int schema_version(void)
{
    return (int)(XXH32(schema, sizeof schema, 0) >> 1) | 1;
}

int schema_create(struct connection *connection)
{
    char finish[64]; /* a pragma takes no parameters */
    snprintf(finish, sizeof finish, "PRAGMA user_version = %d; COMMIT", schema_version());
    TRY(connection_script(connection, "BEGIN IMMEDIATE"));
    TRY(connection_script(connection, schema));
    return connection_script(connection, finish);
}

int schema_check(struct connection *connection)
{
    int64_t version;
    TRY(connection_integer(connection, &version, "PRAGMA user_version", NULL));
    if (version == schema_version())
        return CKPT_OK;
    connection->corrupt = true;
    return fail(CKPT_ECORRUPT, "the catalog has another release's schema");
}
