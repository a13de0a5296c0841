package wire

import (
	"encoding"
	"errors"
	"fmt"
	"reflect"
	"slices"
	"strconv"
	"time"

	"github.com/redisbatch/redisbatch/internal/resp"
)

// checkArgs checks the key and args of a command. It returns the args as values of the basic
// types or lists of strings, how many args they are on the wire, and about how many bytes.
func checkArgs(key string, args []any) (_ []any, count, size int, err error) {
	var total int64
	longest := len(key)
	add := func(length int) {
		count++
		total += int64(resp.ArgSize(length))
		longest = max(longest, length)
	}
	for _, arg := range args {
		switch value := arg.(type) {
		case string:
			add(len(value))
		case []byte:
			add(len(value))
		case []string: // Flattening it would take an allocation for each string.
			for _, text := range value {
				add(len(text))
			}
		default:
			if !isBasic(arg) {
				if args, err = flatten(args); err != nil {
					return nil, 0, 0, err
				}
				return checkArgs(key, args)
			}
			add(8) // A usual number has this many bytes.
		}
	}
	switch {
	case longest > maxArgument:
		return nil, 0, 0, errTooLarge
	case total+int64(len(key)) > maxRequest || count > maxArgs:
		return nil, 0, 0, errHugeRequest
	}
	return args, count, int(total), nil
}

func isBasic(arg any) bool {
	switch arg.(type) {
	case string, []byte, int, int8, int16, int32, int64, uint, uint8, uint16, uint32, uint64, float32, float64, bool:
		return true
	}
	return false
}

// flatten converts args to the basic types, with slices and maps replaced by what they hold.
func flatten(args []any) (flat []any, err error) {
	for i, arg := range args {
		start := len(flat)
		flat = appendElements(flat, arg)
		for j := start; j < len(flat); j++ {
			if flat[j], err = toBasic(flat[j]); err != nil {
				return nil, Invalid(fmt.Sprintf("argument %d %v", i+1, err))
			}
		}
	}
	return flat, nil
}

// appendElements appends what a slice or a string-keyed map holds, or else arg itself.
func appendElements(flat []any, arg any) []any {
	switch value := arg.(type) {
	case encoding.BinaryMarshaler:
		return append(flat, arg)
	case map[string]string: // Reflection would double the cost of the usual HSET.
		return appendPairs(flat, value)
	case map[string]any:
		return appendPairs(flat, value)
	}
	switch v := reflect.ValueOf(arg); {
	case v.Kind() == reflect.Slice && !isBytes(v):
		flat = slices.Grow(flat, v.Len())
		for i := range v.Len() {
			flat = append(flat, v.Index(i).Interface())
		}
	case v.Kind() == reflect.Map && v.Type().Key().Kind() == reflect.String:
		for key, value := range v.Seq2() {
			flat = append(flat, key.String(), value.Interface())
		}
	default:
		flat = append(flat, arg)
	}
	return flat
}

func appendPairs[V any](flat []any, pairs map[string]V) []any {
	flat = slices.Grow(flat, 2*len(pairs))
	for key, value := range pairs {
		flat = append(flat, key, value)
	}
	return flat
}

// isBytes also accepts the named types, such as net.IP and json.RawMessage.
func isBytes(v reflect.Value) bool {
	return v.Kind() == reflect.Slice && v.Type().Elem() == reflect.TypeFor[byte]()
}

// toBasic converts one value. Its errors complete the words "argument n".
func toBasic(arg any) (any, error) {
	v := reflect.ValueOf(arg)
	if arg == nil || (v.Kind() == reflect.Pointer && v.IsNil()) {
		return nil, errors.New("holds nil")
	}
	switch value := arg.(type) {
	case time.Time:
		return value.Format(time.RFC3339Nano), nil
	case *time.Time:
		return toBasic(*value)
	case time.Duration:
		return nil, errors.New("holds a time.Duration: pass its Seconds or Milliseconds as an integer, whichever the command takes")
	case encoding.BinaryMarshaler:
		data, err := value.MarshalBinary()
		if err != nil { // Its text may quote the value.
			return nil, fmt.Errorf("holds a %T whose MarshalBinary failed with a %T", arg, err)
		}
		return slices.Clone(data), nil // The next call may reuse a buffer.
	}
	switch {
	case isBasic(arg):
		return arg, nil
	case isBytes(v):
		return v.Bytes(), nil
	}
	return nil, fmt.Errorf("holds a %T: pass a string, []byte, integer, float, bool, time.Time or "+
		"encoding.BinaryMarshaler, or one slice or string-keyed map of those", arg)
}

// appendArgs appends args, which checkArgs has returned.
func appendArgs(request []byte, args []any) []byte {
	var digits [32]byte
	for _, arg := range args {
		switch value := arg.(type) {
		case string:
			request = resp.AppendArg(request, value)
		case []string:
			for _, text := range value {
				request = resp.AppendArg(request, text)
			}
		default:
			request = resp.AppendArg(request, format(digits[:0], arg))
		}
	}
	return request
}

// argTexts returns args, which checkArgs has returned, as the server will see them.
func argTexts(args []any) (texts []string) {
	for _, arg := range args {
		switch value := arg.(type) {
		case string:
			texts = append(texts, value)
		case []string:
			texts = append(texts, value...)
		default:
			texts = append(texts, string(format(nil, arg)))
		}
	}
	return texts
}

// format returns the text of a basic value that is no string. It may use room for it.
func format(room []byte, arg any) []byte {
	switch value := arg.(type) {
	case []byte:
		return value
	case bool:
		if value {
			return append(room, '1')
		}
		return append(room, '0')
	case int, int8, int16, int32, int64:
		return strconv.AppendInt(room, reflect.ValueOf(arg).Int(), 10)
	case float32, float64:
		return strconv.AppendFloat(room, reflect.ValueOf(arg).Float(), 'f', -1, 64)
	}
	return strconv.AppendUint(room, reflect.ValueOf(arg).Uint(), 10)
}
