package exactjson

import (
	"cmp"
	"encoding"
	"encoding/json"
	"fmt"
	"maps"
	"reflect"
	"slices"
	"strings"
	"time"
	"unicode"
)

// A shape is how encoding/json treats a type.
type shape struct {
	kind    reflect.Kind
	encodes bool    // It has a method that encodes it.
	decodes bool    // It has a method that decodes it.
	fields  []field // Of a struct, with those of embedded structs, in JSON's order.
	hidden  []field // Of a struct: those that only its methods can encode.
	elem    *shape  // Of a pointer, an array, a slice or a map.
}

type field struct {
	reflect.StructField // Index leads from the outermost struct.
	shape               *shape
	key                 string // Its name in JSON.
	optional            bool   // JSON leaves it out if it is empty.

	// If it is reached through an embedded pointer, fields[from:to] are all that are.
	// JSON leaves them out together if the pointer is nil.
	from, to int
}

// A survey finds the shapes of a type and of all that it contains.
type survey struct {
	shapes    map[reflect.Type]*shape
	lossy     bool  // More than a string that is not UTF-8 can alter a value.
	needsV1   bool  // json/v2 might decode it otherwise than encoding/json.
	callsUser bool  // Decoding calls a method that is not time.Time's.
	dropped   error // Names the first field that JSON would drop.
	protobuf  bool  // A protobuf message has such a field.
}

func implements[A, B any](t reflect.Type) bool {
	p := reflect.PointerTo(t)
	return p.Implements(reflect.TypeFor[A]()) || p.Implements(reflect.TypeFor[B]())
}

func (s *survey) shapeOf(t reflect.Type) *shape {
	if known := s.shapes[t]; known != nil {
		return known
	}
	sh := &shape{
		kind:    t.Kind(),
		encodes: implements[json.Marshaler, encoding.TextMarshaler](t),
		decodes: implements[json.Unmarshaler, encoding.TextUnmarshaler](t),
	}
	s.shapes[t] = sh
	s.lossy = s.lossy || sh.encodes || sh.decodes || t.Kind() == reflect.Pointer || t.Kind() == reflect.Interface
	s.callsUser = s.callsUser || (sh.decodes && t != reflect.TypeFor[time.Time]())
	_, hasV2Method := reflect.PointerTo(t).MethodByName("UnmarshalJSONFrom")
	// encoding/json ignores the methods of a struct that has no name.
	s.needsV1 = s.needsV1 || (sh.decodes && t.Name() == "") || t == reflect.TypeFor[json.Number]() || hasV2Method

	if sh.encodes && sh.decodes { // Its methods answer for all that is in it.
		s = &survey{shapes: maps.Clone(s.shapes)}
	}
	switch t.Kind() {
	case reflect.Struct:
		s.addFields(sh, []reflect.Type{t}, nil)
	case reflect.Map:
		key := s.shapeOf(t.Key())
		plain := key.kind == reflect.String || (reflect.Int <= key.kind && key.kind <= reflect.Uintptr)
		s.needsV1 = s.needsV1 || key.decodes || !plain
		fallthrough
	case reflect.Pointer, reflect.Array, reflect.Slice:
		sh.elem = s.shapeOf(t.Elem())
	}
	return sh
}

// addFields adds to sh the fields of the last struct in path, which index leads to
// through the others.
func (s *survey) addFields(sh *shape, path []reflect.Type, index []int) {
	t := path[len(path)-1]
	for f := range t.Fields() {
		tag := f.Tag.Get("json")
		if tag == "-" || f.Name == "_" || (f.Type.Size() == 0 && !f.IsExported() && !f.Anonymous) {
			continue
		}
		f.Index = slices.Concat(index, f.Index)
		drop := func(why string) {
			sh.hidden = append(sh.hidden, field{StructField: f})
			s.dropped = cmp.Or(s.dropped, fmt.Errorf("field %s of %v %s", f.Name, t, why))
			_, isMessage := reflect.PointerTo(t).MethodByName("ProtoReflect")
			s.protobuf = s.protobuf || isMessage
		}
		name, rest, _ := strings.Cut(tag, ",")
		options := strings.Split(rest, ",")
		if strings.ContainsFunc(name, invalidInName) {
			name = ""
			s.needsV1 = true
		}
		// The two agree on these options, and on quoting a plain int64 or uint64.
		s.needsV1 = s.needsV1 || slices.ContainsFunc(options, func(option string) bool {
			isID := f.Type == reflect.TypeFor[int64]() || f.Type == reflect.TypeFor[uint64]()
			return option != "" && option != "omitempty" && option != "omitzero" && (option != "string" || !isID)
		})
		key := cmp.Or(name, f.Name)
		target := f.Type
		if target.Kind() == reflect.Pointer {
			target = target.Elem()
		}
		embedded := f.Anonymous && target.Kind() == reflect.Struct
		switch {
		case !f.IsExported() && (!embedded || target != f.Type):
			drop("is unexported")
		case embedded && name == "" && slices.Contains(path, target):
			drop("embeds itself")
		case embedded && name == "":
			from := len(sh.fields)
			s.addFields(sh, append(slices.Clip(path), target), f.Index)
			s.lossy = s.lossy || target != f.Type
			for i := from; i < len(sh.fields); i++ {
				if inner := &sh.fields[i]; target != f.Type && inner.to == 0 {
					inner.from = from
					inner.to = len(sh.fields)
				}
			}
		case slices.ContainsFunc(sh.fields, func(other field) bool { return other.key == key }):
			drop("or another with the same name in JSON is left out")
		default:
			// An IsZero method, and the second quoting of a string, each need a closer look.
			s.lossy = s.lossy || (rest != "" && rest != "omitempty")
			neverEmpty := f.Type.Kind() == reflect.Struct || (f.Type.Kind() == reflect.Array && f.Type.Len() > 0)
			optional := slices.Contains(options, "omitzero") || (slices.Contains(options, "omitempty") && !neverEmpty)
			sh.fields = append(sh.fields, field{StructField: f, shape: s.shapeOf(f.Type), key: key, optional: optional})
		}
	}
}

// invalidInName reports whether r makes encoding/json ignore the name in a tag.
func invalidInName(r rune) bool {
	return !unicode.IsLetter(r) && !unicode.IsDigit(r) && !strings.ContainsRune("!#$%&()*+-./:;<=>?@[]^_{|}~ ", r)
}
