// Package docs has only the tests that keep the manual true to the code.
package docs

import (
	"io/fs"
	"os"
	"path"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

var project = os.DirFS("..")

// filesEndingIn returns the text of each file, by its path.
func filesEndingIn(t *testing.T, suffix string) map[string]string {
	files := map[string]string{}
	require.NoError(t, fs.WalkDir(project, ".", func(name string, _ fs.DirEntry, err error) error {
		if err != nil || !strings.HasSuffix(name, suffix) {
			return err
		}
		text, err := fs.ReadFile(project, name)
		files[name] = string(text)
		return err
	}))
	return files
}

func squeeze(code string) string { return strings.Join(strings.Fields(code), " ") }

func TestGoCodeIsCopiedFromCodeThatCompiles(t *testing.T) {
	var sources []string
	for name, text := range filesEndingIn(t, ".go") {
		if strings.Contains(name, "example") {
			sources = append(sources, squeeze(text))
		}
	}
	blocks := 0
	for name, text := range filesEndingIn(t, ".md") {
		for _, block := range regexp.MustCompile("(?s)```go\n(.*?)```").FindAllStringSubmatch(text, -1) {
			blocks++
			copied := slices.ContainsFunc(sources, func(source string) bool { return strings.Contains(source, squeeze(block[1])) })
			assert.True(t, copied, "%s has code that no example has:\n%s", name, block[1])
		}
	}
	require.NotZero(t, blocks)
}

func TestLinksLeadSomewhere(t *testing.T) {
	for name, text := range filesEndingIn(t, ".md") {
		text = regexp.MustCompile("(?s)```.*?```|`[^`]*`").ReplaceAllString(text, "")
		for _, link := range regexp.MustCompile(`\]\(([^):#]+)(#[^)]*)?\)`).FindAllStringSubmatch(text, -1) {
			_, err := fs.Stat(project, path.Join(path.Dir(name), link[1]))
			assert.NoError(t, err, name)
		}
	}
}
