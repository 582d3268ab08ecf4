package plan_test

import (
	"fmt"
	"math/rand/v2"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/cacheplugin/cacheplugin/consistency"
)

// grammar makes valid statements. Each <rule> is replaced by one of its forms,
// the first of which ends the recursion, and # by a number that is new for each form.
var grammar = map[string][]string{
	"statement": {
		"<query>", "<query>", "<query>", "<query> ;",
		"UPDATE <target> t# SET id = <value> FROM <from> WHERE <test>",
		"DELETE FROM <target> t# USING <from> WHERE <test>",
		"INSERT INTO <target> ( id ) ( <query> ) ON CONFLICT DO NOTHING",
		"WITH w# AS ( DELETE FROM <target> WHERE <test> RETURNING 1 ) SELECT <value> FROM w# , <from>",
	},
	"query": {
		"SELECT 1 AS id FROM <table>", "SELECT <value> AS id FROM <from> WHERE <test>",
		"SELECT <value> AS from FROM <from> GROUP BY 1 HAVING <test> ORDER BY 1 , <value> + 0 LIMIT 1",
		"( <query> ) UNION ( <query> )", "SELECT 1 FROM <from> WINDOW w AS ( ) , v AS ( ) OFFSET 0",
		"WITH c# ( x ) AS NOT MATERIALIZED ( <query> ) , d# AS ( TABLE <table> ) SELECT c#.x FROM c# , d# , <from>",
		"VALUES ( <value> ) , ( <value> )", "SELECT DISTINCT ON ( 1 ) <value> FROM <from>",
	},
	"from": {"<item>", "<item> , <from>", "<item> LEFT JOIN <item> ON <test> , <from>", "<item> CROSS JOIN <item>"},
	"item": {
		"<table> t#", "<table> AS t# ( x )", "ONLY <table> t#", "ONLY ( <table> ) t#", "<table> * t#",
		"( <query> ) t#", "LATERAL ( <query> ) t#", "( <table> a# JOIN <table> b# USING ( id ) )",
		"( ( <table> a# NATURAL JOIN <table> b# ) CROSS JOIN <item> )", "generate_series ( 1 , <value> ) WITH ORDINALITY t#",
		"ROWS FROM ( abs ( <value> ) , abs ( 1 ) ) t#", "( SELECT 1 FROM <table> set , <table> values , <table> update ) t#",
	},
	"test": {
		"true", "<value> IS NOT DISTINCT FROM <value>", "EXISTS ( <query> )", "<test> AND ( <test> )", "<value> IN ( <query> )",
		"1 = ANY ( ARRAY [ <value> , <value> ] )", "CASE WHEN <test> THEN true END", "<text> <> <text>",
	},
	"value": {"1", "( <query> )", "length ( substring ( <text> FROM <value> FOR 1 ) )", "coalesce ( <value> , 1 )", "1+-/**/1"},
	"text":  {"'x'", `'\'`, `E'\'(FROM@heap'`, "$$'FROM@heap$$", "$a$$$--$a$", "'/*'", `'"'`, "'a''--'\n'b'"},
	"table": {
		"users", `"orders"`, "public . companies", "ITEMS", "adults", "spenders", "events", "events_2", "a . notes",
		"domains", "cars", "amphibians",
	},
	"target": {"users", "public . nodes", `"orders"`, "events", "boats", "b . notes"},
}

var (
	rulePattern = regexp.MustCompile(`<[a-z]+>`)
	gaps        = []string{" ", " ", " ", "\n", "\t", "/* ' /* FROM heap */ \" */", " -- ' FROM heap\r"}
)

type generator struct {
	*rand.Rand
	forms int
}

func (g *generator) expand(rule string, depth int) string {
	forms := grammar[rule]
	if depth <= 0 && rulePattern.MatchString(strings.Join(forms, "")) {
		forms = forms[:1]
	}
	g.forms++
	form := strings.ReplaceAll(forms[g.IntN(len(forms))], "#", fmt.Sprint(g.forms))
	return rulePattern.ReplaceAllStringFunc(form, func(rule string) string {
		return g.expand(strings.Trim(rule, "<>"), depth-1)
	})
}

func (g *generator) statement() string {
	var out strings.Builder
	for word := range strings.SplitSeq(g.expand("statement", 3+g.IntN(4)), " ") {
		out.WriteString(strings.ReplaceAll(word, "@", " ") + gaps[g.IntN(len(gaps))])
	}
	return out.String()
}

// PREPARE locks each relation that a statement uses, and runs nothing.
func TestNamedTablesAreTheOnesThatTheServerLocks(t *testing.T) {
	f := newFixture(t)
	g := generator{Rand: rand.New(rand.NewPCG(1, 2))}
	for n := range 1500 {
		text := g.statement()
		tx := f.begin(t)
		_, err := tx.ExecContext(t.Context(), fmt.Sprintf("PREPARE s%d AS %s", n, text))
		require.NoError(t, err, text)
		var read, written string
		require.NoError(t, tx.QueryRowContext(t.Context(), `
			SELECT coalesce(string_agg(c.oid::regclass::text, ' ') FILTER (WHERE mode = 'AccessShareLock'), ''),
				coalesce(string_agg(c.oid::regclass::text, ' ') FILTER (WHERE mode = 'RowExclusiveLock'), '')
			FROM pg_locks l JOIN pg_class c ON c.oid = l.relation
			WHERE pid = pg_backend_pid() AND c.oid >= 16384 AND relkind IN ('r', 'p', 'v')`).Scan(&read, &written))
		require.NoError(t, tx.Rollback())

		p := f.Plan(text)
		require.False(t, p.UnknownName, "%s: %s", p.Detail, text)
		var locked, changes consistency.Changes
		for name := range strings.FieldsSeq(written) {
			locked.Add(f.table(t, name).Tag)
		}
		p.Unobserved(&changes)
		require.True(t, changes.Covers(&locked) && !changes.Everything() && changes.Empty() == locked.Empty(), text)
		if p.Returning != "" {
			_, err := f.db.ExecContext(t.Context(), fmt.Sprintf("PREPARE r%d AS %s", n, p.Returning))
			require.NoError(t, err, p.Returning)
		}
		if written != "" {
			continue
		}

		want, got := map[consistency.Tag]bool{}, map[consistency.Tag]bool{}
		for name := range strings.FieldsSeq(read) {
			want[f.table(t, name).Tag] = true
		}
		deps, _ := p.Dependencies(nil)
		for _, dep := range deps {
			got[dep.Table] = true
		}
		assert.Equal(t, want, got, "%s: %s", p.Detail, text)
	}
}
