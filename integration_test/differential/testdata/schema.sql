{{/* A template of a schema. The dot is the type of the owners' key. */}}
CREATE EXTENSION citext;
CREATE DOMAIN positive AS bigint CHECK (VALUE > 0);

{{define "actions"}}
	ON DELETE {{pick "CASCADE" "CASCADE" "SET NULL" "NO ACTION"}} ON UPDATE {{pick "CASCADE" "CASCADE" "SET NULL" "NO ACTION"}}
	{{pick "" "" "DEFERRABLE INITIALLY DEFERRED"}}
{{end}}

CREATE TABLE owners (
	id {{.}} PRIMARY KEY,
	email {{pick "text" "varchar(40)" "citext"}} {{pick "UNIQUE" "UNIQUE" ""}},
	name text NOT NULL DEFAULT '',
	level smallint NOT NULL DEFAULT 0 CHECK (level < 9),
	mood mood NOT NULL DEFAULT 'calm',
	name_length int GENERATED ALWAYS AS (length(name)) STORED,
	item_count int NOT NULL DEFAULT 0,
	created_at {{pick "timestamptz" "timestamp"}}, updated_at timestamptz, deleted_at timestamptz);
{{if maybe}} CREATE INDEX ON owners (name_length); {{end}}
{{if maybe}} CREATE INDEX ON owners (mood, level); {{end}}
{{if maybe}} CREATE INDEX ON owners (level); {{end}}
{{if maybe}} CREATE INDEX ON owners USING hash (name); {{end}}

CREATE TABLE profiles (owner_id {{.}} PRIMARY KEY REFERENCES owners ON DELETE CASCADE ON UPDATE CASCADE, bio text, links {{pick "jsonb" "text"}});
CREATE TABLE labels (id int PRIMARY KEY, name text);
CREATE TABLE owner_labels (
	owner_id {{.}} REFERENCES owners ON DELETE CASCADE ON UPDATE CASCADE,
	label_id int {{pick "REFERENCES labels ON DELETE CASCADE" ""}},
	PRIMARY KEY (owner_id, label_id));
CREATE TABLE related_labels (
	label_id int REFERENCES labels ON DELETE CASCADE, related_id int REFERENCES labels ON DELETE CASCADE, UNIQUE (label_id, related_id));
CREATE TABLE tallies (name text PRIMARY KEY, n int NOT NULL);

{{$partitioned := maybe}}
CREATE TABLE items (
	id bigserial PRIMARY KEY,
	owner_id {{.}} {{if or maybe maybe}} REFERENCES owners {{template "actions"}} {{end}},
	shelf int NOT NULL DEFAULT 0, code text, price {{pick "numeric(8,2)" "float8"}}, data bytea)
{{if $partitioned}}
	PARTITION BY RANGE (id);
	CREATE TABLE low_items PARTITION OF items FOR VALUES FROM (0) TO (12);
	CREATE TABLE high_items PARTITION OF items DEFAULT;
{{else}};
	CREATE VIEW low_items AS SELECT * FROM items WHERE id < 12;
{{end}}
ALTER SEQUENCE items_id_seq RESTART 100;
{{if maybe}} CREATE INDEX ON items (shelf); {{end}}
{{if maybe}} CREATE INDEX ON items (code); {{end}}
{{if maybe}} CREATE INDEX ON items (owner_id, shelf); {{end}}

CREATE VIEW holdings AS
	SELECT o.id, o.name, count(i.id) AS items, max(i.price) AS dearest FROM owners o LEFT JOIN items i ON i.owner_id = o.id GROUP BY o.id;
CREATE MATERIALIZED VIEW shelf_totals AS SELECT shelf, count(*) AS items FROM items GROUP BY shelf;
CREATE UNIQUE INDEX ON shelf_totals (shelf);
CREATE VIEW chosen AS SELECT id FROM items WHERE shelf = 0;

CREATE FUNCTION tally(what text) RETURNS int LANGUAGE sql AS
	'INSERT INTO tallies VALUES (what, 1) ON CONFLICT (name) DO UPDATE SET n = tallies.n + 1 RETURNING n';
CREATE FUNCTION shelved(int) RETURNS bigint LANGUAGE sql {{pick "STABLE" "IMMUTABLE" "VOLATILE"}} AS 'SELECT count(*) FROM items WHERE shelf = $1';
CREATE PROCEDURE rename_label(int, text) LANGUAGE plpgsql AS $$ BEGIN
	{{pick "UPDATE labels SET name = $2 WHERE id = $1" "EXECUTE format('UPDATE labels SET name = %L WHERE id = %s', $2, $1)"}};
END $$;

{{if maybe}}
	CREATE FUNCTION count_items() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
		UPDATE owners SET item_count = item_count + 1 WHERE id = NEW.owner_id;
		RETURN NULL;
	END $$;
	CREATE TRIGGER count_items AFTER INSERT ON items FOR EACH ROW EXECUTE FUNCTION count_items();
{{end}}
{{if maybe}}
	CREATE FUNCTION tidy() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
		{{pick "NEW.updated_at := '2020-02-02'" "NEW.level = length(NEW.name)" "SELECT 'glad' INTO NEW.mood" "IF NEW.level = 3 THEN RETURN NULL; END IF"}};
		RETURN NEW;
	END $$;
	CREATE TRIGGER tidy BEFORE UPDATE ON owners FOR EACH ROW EXECUTE FUNCTION tidy();
{{end}}
CREATE FUNCTION audit() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN PERFORM tally(TG_OP); RETURN NULL; END $$;
{{if maybe}} CREATE TRIGGER audit AFTER UPDATE OR DELETE ON items FOR EACH STATEMENT EXECUTE FUNCTION audit(); {{end}}
{{if maybe}} CREATE CONSTRAINT TRIGGER audit AFTER INSERT OR DELETE ON owner_labels INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION audit(); {{end}}
{{if and maybe maybe}} CREATE RULE audit AS ON DELETE TO profiles DO ALSO UPDATE tallies SET n = n + 1; {{end}}

INSERT INTO labels SELECT n, 'label' FROM generate_series(1, 5) n;
INSERT INTO related_labels VALUES (1, 2), (1, 3), (2, 3), (4, 1);
{{range 6}}
	INSERT INTO owners (id, email, name, level) VALUES ({{key .}}, 'm{{.}}@example.com', 'Al', {{.}} % 4);
	INSERT INTO profiles VALUES ({{key .}}, 'bio', '["a"]');
	INSERT INTO owner_labels VALUES ({{key .}}, 1 + {{.}} % 5);
	INSERT INTO items SELECT {{.}} * 3 + n, {{key .}}, n, 'a', n * 1.25, '\x00ff' FROM generate_series(1, 3) n;
{{end}}
