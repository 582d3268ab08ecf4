package sqlscan

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

var tokenValues = map[string][]string{
	`SeLeCt "A""b".Ünï$1`:          {"select", `A"b`, ".", "Ünï$1"},
	`a=-1 b!=c d@-e f</*x*/g`:      {"a", "=", "-", "1", "b", "<>", "c", "d", "@-", "e", "f", "<", "g"},
	"a/* /* ' */ */b-- '\rc":       {"a", "b", "c"},
	`'a''b' '\' E'\'\\' e'\n'`:     {"a'b", `\`, `'\`, "\n"},
	"E'a' -- x\n '\\'' 'b'":        {"a'", "b"},
	`$1 $$'$$ $x$ $$ $x$ a$$b`:     {"1", "'", " $$ ", "a$$b"},
	`1.5e-3 .5 1..2 1e x::y[1:2]`:  {"1.5e-3", ".5", "1", "..", "2", "1", "e", "x", "::", "y", "[", "1", ":", "2", "]"},
	strings.Repeat("a", 62) + "éz": {strings.Repeat("a", 62)},
}

func TestTokenize(t *testing.T) {
	for source, want := range tokenValues {
		ts, err := tokenize(source)
		require.NoError(t, err, source)
		var got []string
		for _, token := range ts {
			got = append(got, token.value)
		}
		assert.Equal(t, want, got, source)
	}
	for _, source := range []string{`'a`, `E'a\'`, `"a`, `""`, `/* /* */`, `$a$ $b$`, `(]`, `(`, `)`, "a\x00", `\d`} {
		_, err := tokenize(source)
		assert.ErrorIs(t, err, ErrMalformed, source)
	}
	_, err := tokenize(`U&"\0061"`)
	assert.ErrorIs(t, err, ErrUnicodeName)
}

func TestTriggerAssignments(t *testing.T) {
	for source, want := range map[string][]string{
		`IF NEW.id > 0 AND NEW.a <> OLD.a THEN NEW."B" := lower(NEW.c); END IF; RETURN NEW;`: {"B"},
		`SELECT 1, 2 INTO NEW.a, new.b; RETURN NULL;`:                                        {"a", "b"},
	} {
		body := ParseBody("plpgsql", "BEGIN "+source+" END")
		assert.Equal(t, want, body.Assigns, source)
		assert.False(t, body.AssignsAny, source)
	}
	for _, source := range []string{`NEW := f(NEW);`, `SELECT * INTO NEW FROM t;`, `RETURN other;`, `CALL p(NEW.a);`, `DECLARE n ALIAS FOR NEW;`} {
		assert.True(t, ParseBody("plpgsql", "BEGIN "+source+" END").AssignsAny, source)
	}
}

func FuzzParse(f *testing.F) {
	for source := range tokenValues {
		f.Add(source)
	}
	f.Add(`SELECT a, t.* FROM t x WHERE (a IN ($1, 2) AND b = ANY($2::int[])) ORDER BY a DESC LIMIT $3`)
	f.Add(`ALTER TABLE t ALTER a TYPE varchar(5)[] USING a::text, ALTER b SET DEFAULT f(1)`)
	f.Add(`EXPLAIN (ANALYZE) INSERT INTO t AS x VALUES (1) ON CONFLICT DO UPDATE SET (a) = (1); COPY t FROM STDIN`)
	f.Add(`DO $$ BEGIN TRUNCATE ONLY (t); EXECUTE format('DELETE '); NEW.a := 1; END $$`)
	f.Fuzz(func(t *testing.T, source string) {
		ts, _ := tokenize(source)
		end := int32(0)
		for _, token := range ts {
			require.True(t, end <= token.start && token.start < token.end && int(token.end) <= len(source))
			alone, err := tokenize(source[token.start:token.end])
			if token.kind != punctuation {
				require.NoError(t, err)
				require.Len(t, alone, 1)
				require.Equal(t, token.value, alone[0].value)
			}
			end = token.end
		}
		ParseBody("plpgsql", source)
		statements, _ := Parse(source)
		for _, statement := range statements {
			statement.Select()
			statement.Alteration()
			statement.Tail()
		}
	})
}
