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
	"unicode"
)

// A shape is how encoding/json treats a type.
type shape struct {
	custom   bool    // it has a method that encodes or decodes it
	object   bool    // it is a struct
	fields   []field // of a struct, those of embedded structs included, in JSON's order
	required int     // how many of fields are not optional
	hidden   bool    // it is a struct with state that only its methods encode
	elem     *shape  // of a pointer, an array, a slice or a map
	pointer  bool
}

type field struct {
	name     string // in JSON
	goName   string
	index    []int
	optional bool // JSON may leave it out
	shape    *shape
}

// A survey finds the shapes of a type and of all that it contains.
type survey struct {
	shapes     map[reflect.Type]*shape
	simple     bool // there is no pointer, interface or custom type
	hasStructs bool
	err        error // the first field that JSON would drop
}

func implements[A, B any](t reflect.Type) bool {
	p := reflect.PointerTo(t)
	return p.Implements(reflect.TypeFor[A]()) || p.Implements(reflect.TypeFor[B]())
}

func (s *survey) shapeOf(t reflect.Type) *shape {
	if known := s.shapes[t]; known != nil {
		return known
	}
	encodes := implements[json.Marshaler, encoding.TextMarshaler](t)
	decodes := implements[json.Unmarshaler, encoding.TextUnmarshaler](t)
	sh := &shape{custom: encodes || decodes, object: t.Kind() == reflect.Struct, pointer: t.Kind() == reflect.Pointer}
	s.shapes[t] = sh
	s.simple = s.simple && !sh.custom && !sh.pointer && t.Kind() != reflect.Interface
	s.hasStructs = s.hasStructs || sh.object && !sh.custom

	if encodes && decodes { // its methods answer for all that is in it
		s = &survey{shapes: maps.Clone(s.shapes)}
	}
	switch t.Kind() {
	case reflect.Struct:
		s.addFields(sh, []reflect.Type{t}, nil, false)
	case reflect.Map:
		s.shapeOf(t.Key())
		fallthrough
	case reflect.Pointer, reflect.Array, reflect.Slice:
		sh.elem = s.shapeOf(t.Elem())
	}
	return sh
}

// addFields adds to sh the fields of the last struct in path, which index leads to
// through the others.
func (s *survey) addFields(sh *shape, path []reflect.Type, index []int, optional bool) {
	t := path[len(path)-1]
	for f := range t.Fields() {
		tag := f.Tag.Get("json")
		if tag == "-" || f.Name == "_" || f.Type.Size() == 0 && !f.IsExported() && !f.Anonymous {
			continue
		}
		drop := func(why string) {
			sh.hidden = true
			s.err = cmp.Or(s.err, fmt.Errorf("field %s of %v %s, so it would come back empty. Rename it, or tag it `json:\"-\"`", f.Name, t, why))
		}
		name, options, _ := strings.Cut(tag, ",")
		if strings.ContainsFunc(name, invalidInName) {
			name = ""
		}
		target, at := f.Type, append(slices.Clip(index), f.Index[0])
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
			s.simple = s.simple && target == f.Type
			s.addFields(sh, append(slices.Clip(path), target), at, optional || target != f.Type)
		case slices.ContainsFunc(sh.fields, func(other field) bool { return other.name == cmp.Or(name, f.Name) }):
			drop("or another with the same name in JSON is left out")
		default:
			omits := strings.Contains(options, "omitempty") || strings.Contains(options, "omitzero")
			// An IsZero method, and the second quoting of a string, each need a closer look.
			s.simple = s.simple && (options == "" || options == "omitempty")
			if !optional && !omits {
				sh.required++
			}
			sh.fields = append(sh.fields, field{cmp.Or(name, f.Name), f.Name, at, optional || omits, s.shapeOf(f.Type)})
		}
	}
}

// invalidInName reports whether r makes encoding/json ignore the name in a tag.
func invalidInName(r rune) bool {
	return !unicode.IsLetter(r) && !unicode.IsDigit(r) && !strings.ContainsRune("!#$%&()*+-./:;<=>?@[]^_{|}~ ", r)
}
