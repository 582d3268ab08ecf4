package jobs

import (
	"encoding"
	"encoding/json"
	"fmt"
	"reflect"
)

// CheckArguments reports the part of a type that JSON would not bring back as it was.
func CheckArguments(t reflect.Type) error { return checkPlain(t, map[reflect.Type]bool{}) }

func checkPlain(t reflect.Type, seen map[reflect.Type]bool) error {
	if seen[t] || decodesItself(t) {
		return nil
	}
	seen[t] = true
	switch t.Kind() {
	case reflect.Interface, reflect.Func, reflect.Chan, reflect.UnsafePointer, reflect.Complex64, reflect.Complex128:
		return fmt.Errorf("its arguments must be plain data, and %s is not", t)
	case reflect.Map:
		if _, err := json.Marshal(reflect.MakeMap(t).Interface()); err != nil {
			return fmt.Errorf("its arguments must be plain data: %w", err)
		}
		return checkPlain(t.Elem(), seen)
	case reflect.Pointer, reflect.Slice, reflect.Array:
		return checkPlain(t.Elem(), seen)
	case reflect.Struct:
		for field := range t.Fields() {
			promotes := field.Anonymous && field.Type.Kind() == reflect.Struct
			if !field.IsExported() && !promotes || field.Tag.Get("json") == "-" {
				return fmt.Errorf("its arguments must be plain data, and JSON leaves out the field %s of %s", field.Name, t)
			}
			if err := checkPlain(field.Type, seen); err != nil {
				return err
			}
		}
	}
	return nil
}

func decodesItself(t reflect.Type) bool {
	switch reflect.New(t).Interface().(type) {
	case json.Unmarshaler, encoding.TextUnmarshaler:
		return true
	}
	return false
}
