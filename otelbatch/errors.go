package otelbatch

import (
	"context"
	"errors"
	"io"
	"net"
	"strings"

	"github.com/redis/go-redis/v9"
	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/codes"
	semconv "go.opentelemetry.io/otel/semconv/v1.45.0"
	"go.opentelemetry.io/otel/trace"

	"github.com/redisbatch/redisbatch"
)

// markError does nothing for nil. redisbatch's errors hold no key or value.
func markError(span trace.Span, err error) {
	if err != nil {
		span.SetStatus(codes.Error, err.Error())
		span.SetAttributes(errorAttributes(err)...)
	}
}

// errorAttributes classifies err into few values, so that metrics can carry them.
func errorAttributes(err error) []attribute.KeyValue {
	if refusal, ok := errors.AsType[redis.Error](err); ok {
		code, _, _ := strings.Cut(refusal.Error(), " ")
		return []attribute.KeyValue{semconv.ErrorTypeKey.String(code), semconv.DBResponseStatusCode(code)}
	}
	kind := semconv.ErrorTypeOther
	switch netErr, isNet := errors.AsType[net.Error](err); {
	case err == nil:
		return nil
	case errors.Is(err, context.Canceled):
		kind = semconv.ErrorTypeKey.String("canceled")
	case isNet && netErr.Timeout(): // which includes a context's deadline
		kind = semconv.ErrorTypeKey.String("timeout")
	case isNet || errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF):
		kind = semconv.ErrorTypeKey.String("connection")
	case errors.Is(err, redisbatch.ErrMoved):
		kind = semconv.ErrorTypeKey.String("moved")
	case errors.Is(err, redisbatch.ErrInvalid):
		kind = semconv.ErrorTypeKey.String("invalid")
	}
	return []attribute.KeyValue{kind}
}
