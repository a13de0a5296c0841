package exactjson

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"reflect"
	"slices"
	"strings"
)

// maxExact bounds the range in which a float64 holds every integer.
const maxExact = 1 << 53

var (
	errChanged = errors.New("it would come back as another value")
	errLeftOut = errors.New("it would come back empty")
	errNotUTF8 = errors.New("a string would change, as one that is not UTF-8 does")
	errRounded = errors.New("a number in an interface would be rounded to a float64")

	rawMessage = reflect.TypeFor[json.RawMessage]()

	// decodedTypes are those that encoding/json puts in an interface, apart from bool and float64.
	decodedTypes = []reflect.Type{reflect.TypeFor[string](), reflect.TypeFor[[]any](), reflect.TypeFor[map[string]any]()}
)

// differ says how back differs from the value v that it was decoded from, or returns
// nil. s is their shape, and nil inside an interface. These are no differences:
//
//   - a nil slice or map, and an empty one
//   - a number in an interface, and the same number as a float64
//   - the forms of a scalar, of bytes or of unexported state that the type's Equal
//     method takes for equal, as time.Time's and net.IP's do
//   - the spelling of a json.RawMessage
//   - fields that are tagged "-"
func differ(s *shape, v, back reflect.Value) error {
	if s == nil {
		s = new(shape)
	}
	equal := false
	if (s.encodes || s.decodes) && v.CanInterface() {
		var known bool
		if equal, known = callEqual(v, back); known && !equal {
			return errChanged
		}
	}
	// Equal may compare only an ID, so it does not answer for fields and elements.
	if equal && s.kind != reflect.Struct && (s.elem == nil || s.elem.kind == reflect.Uint8) {
		return nil
	}
	switch v.Kind() {
	case reflect.Struct:
		// Unexported state may have several forms for one value, so its encoding is compared.
		if !equal && s.hidden != nil && v.CanInterface() && !bytes.Equal(encoded(v), encoded(back)) {
			return errChanged
		}
		return differInFields(s, v, back)
	case reflect.Pointer:
		if v.IsNil() || back.IsNil() {
			return unless(v.IsNil() == back.IsNil(), errChanged)
		}
		return differ(s.elem, v.Elem(), back.Elem())
	case reflect.Interface:
		return differInInterface(v.Elem(), back.Elem())
	case reflect.Array, reflect.Slice, reflect.Map:
		return differInElements(s, v, back)
	case reflect.String:
		return unless(v.Equal(back), errNotUTF8)
	case reflect.Func, reflect.Chan: // only inside a custom type, whose methods answer for it
		return nil
	}
	return unless(v.Equal(back), errChanged)
}

func unless(ok bool, err error) error {
	if ok {
		return nil
	}
	return err
}

// callEqual compares values of a custom type by its own notion, if it has one.
func callEqual(v, back reflect.Value) (equal, known bool) {
	if v.Type() == rawMessage {
		return true, true
	}
	m := v.MethodByName("Equal")
	if !m.IsValid() || m.Type().NumIn() != 1 || m.Type().In(0) != v.Type() || m.Type().NumOut() != 1 || m.Type().Out(0).Kind() != reflect.Bool {
		return false, false
	}
	return m.Call([]reflect.Value{back})[0].Bool(), true
}

func differInFields(s *shape, v, back reflect.Value) error {
	for _, f := range slices.Concat(s.fields, s.hidden) {
		a, aErr := v.FieldByIndexErr(f.Index) // An error is a nil embedded pointer.
		b, bErr := back.FieldByIndexErr(f.Index)
		var err error
		switch {
		case aErr != nil || bErr != nil:
			err = unless((aErr == nil) == (bErr == nil), errChanged)
		case f.shape == nil:
			// A part of a time or of a number may become zero while the value stays,
			// as the exponent of the decimal 1.0 does.
			isPart := f.PkgPath == "time" || f.PkgPath == "math/big" || (a.CanInt() && slices.ContainsFunc(s.hidden, isBigNumber))
			err = unless(isPart || isEmpty(a) || !isEmpty(b), errLeftOut)
		default:
			err = differ(f.shape, a, b)
		}
		if err != nil {
			return fmt.Errorf("field %s: %w", f.Name, err)
		}
	}
	return nil
}

func isBigNumber(f field) bool {
	return strings.HasPrefix(strings.TrimPrefix(f.Type.String(), "*"), "big.")
}

func isEmpty(v reflect.Value) bool {
	return v.IsZero() || ((v.Kind() == reflect.Slice || v.Kind() == reflect.Map) && v.Len() == 0)
}

// encoded returns v as JSON, by methods with pointer receivers too, or nil.
func encoded(v reflect.Value) []byte {
	p := reflect.New(v.Type())
	p.Elem().Set(v)
	data, _ := json.Marshal(p.Interface())
	return data
}

func differInElements(s *shape, v, back reflect.Value) error {
	if v.Len() != back.Len() {
		return errChanged
	}
	if v.Kind() == reflect.Slice && v.Type().Elem().Kind() == reflect.Uint8 {
		return unless(bytes.Equal(v.Bytes(), back.Bytes()), errChanged)
	}
	if v.Kind() != reflect.Map {
		for i := range v.Len() {
			if err := differ(s.elem, v.Index(i), back.Index(i)); err != nil {
				return err
			}
		}
		return nil
	}
	for key, value := range v.Seq2() {
		other := back.MapIndex(key)
		if !other.IsValid() {
			return errors.New("the key of a map would change")
		}
		if err := differ(s.elem, value, other); err != nil {
			return err
		}
	}
	return nil
}

// differInInterface compares what two interfaces hold.
func differInInterface(v, back reflect.Value) error {
	switch {
	case !v.IsValid():
		return unless(!back.IsValid(), errChanged)
	case !back.IsValid():
		if kind := v.Kind(); (kind == reflect.Slice || kind == reflect.Map) && v.IsNil() {
			return nil
		}
	case v.Type() == back.Type():
		if v.Kind() == reflect.Float64 || v.Kind() == reflect.Bool || slices.Contains(decodedTypes, v.Type()) {
			return differ(nil, v, back)
		}
		return unless(bytes.Equal(encoded(v), encoded(back)), errChanged) // an UnmarshalJSON method has put it there
	case back.Kind() != reflect.Float64:
	case v.CanInt():
		return unless(-maxExact <= v.Int() && v.Int() <= maxExact && int64(back.Float()) == v.Int(), errRounded)
	case v.CanUint():
		return unless(v.Uint() <= maxExact && uint64(back.Float()) == v.Uint(), errRounded)
	case v.CanFloat():
		return unless(float32(v.Float()) == float32(back.Float()), errRounded)
	}
	return fmt.Errorf("a %v in an interface would come back as another type", v.Type())
}
