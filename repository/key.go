package repository

import (
	"context"
	"fmt"
	"reflect"
	"strings"

	"gorm.io/gorm"
	"gorm.io/gorm/schema"

	"github.com/cacheplugin/cacheplugin/internal/postgres"
	"github.com/cacheplugin/cacheplugin/internal/postgres/plan"
)

// A key is the primary key of a model.
type key[ID comparable] struct {
	field    *schema.Field
	uuidText bool // the column is a uuid and the field a string, so an id has many spellings
}

func keyOf[ID comparable](model *schema.Schema, dialector gorm.Dialector) (key[ID], error) {
	if n := len(model.PrimaryFields); n != 1 {
		return key[ID]{}, fmt.Errorf("its primary key must be one field, and has %d", n)
	}
	field, id := model.PrimaryFields[0], reflect.TypeFor[ID]()
	switch {
	case field.IndirectFieldType != id:
		return key[ID]{}, fmt.Errorf("the type of its primary key %s is %s, not %s", field.Name, field.IndirectFieldType, id)
	case field.Serializer != nil:
		return key[ID]{}, fmt.Errorf("its primary key %s has a serializer", field.Name)
	}
	isUUID := dialector != nil && dialector.Name() == postgres.Dialect && strings.EqualFold(strings.TrimSpace(string(field.DataType)), "uuid")
	return key[ID]{field, isUUID && id.Kind() == reflect.String}, nil
}

// of returns the id of a row, unless it is a nil pointer.
func (k key[ID]) of(ctx context.Context, row reflect.Value) (id ID, present bool) {
	value := reflect.Indirect(k.field.ReflectValueOf(ctx, row))
	if !value.IsValid() {
		return id, false
	}
	return reflect.TypeAssert[ID](value)
}

// canonical spells id as the database returns it, and reports whether a row could have it.
func (k key[ID]) canonical(id ID) (_ ID, possible bool) {
	if !k.uuidText {
		return id, true
	}
	spelled := id
	value := reflect.ValueOf(&spelled).Elem()
	text, possible := plan.CanonicalUUID(value.String())
	value.SetString(text)
	return spelled, possible
}

var ornaments = strings.NewReplacer("-", "", "{", "", "}", "", " ", "")

// outline is the same for text ids that a column may hold equal: a uuid's spellings,
// citext's cases, the padding of char(n). It is empty for other types.
func outline[ID comparable](id ID) string {
	if reflect.TypeFor[ID]().Kind() != reflect.String {
		return ""
	}
	return strings.ToLower(ornaments.Replace(reflect.ValueOf(id).String()))
}
