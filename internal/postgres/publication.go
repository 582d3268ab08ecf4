package postgres

// Publication is the name of the one that the change feed keeps while it runs.
const Publication = "cacheplugin"

// HasReplicaIdentity is a condition on c, a row of pg_class. A published table
// that fails it refuses every UPDATE and DELETE; since version 18, so may one that
// has a generated column in its identity.
const HasReplicaIdentity = `(EXISTS (
    SELECT FROM (
      SELECT NULL::int2[] WHERE c.relreplident = 'f'
      UNION ALL SELECT indkey::int2[] FROM pg_catalog.pg_index WHERE indrelid = c.oid AND indisvalid AND indimmediate
        AND CASE c.relreplident WHEN 'd' THEN indisprimary WHEN 'i' THEN indisreplident END
    ) identity (columns)
    WHERE current_setting('server_version_num')::int < 180000 OR NOT EXISTS (SELECT FROM pg_catalog.pg_attribute
      WHERE attrelid = c.oid AND attgenerated <> '' AND (columns IS NULL OR attnum = ANY (columns)))))`
