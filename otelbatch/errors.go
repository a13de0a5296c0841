package otelbatch

import (
	"context"
	"errors"
	"io"
	"net"
	"regexp"
	"strings"

	"github.com/redis/go-redis/v9"
	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/codes"
	semconv "go.opentelemetry.io/otel/semconv/v1.45.0"
	"go.opentelemetry.io/otel/trace"

	"github.com/redisbatch/redisbatch"
)

// markError gives span the kind of err, and none of its text. It does nothing for nil.
func markError(span trace.Span, err error) {
	if attributes := errorAttributes(err); attributes != nil {
		span.SetStatus(codes.Error, attributes[0].Value.AsString())
		span.SetAttributes(attributes...)
	}
}

// errorCode matches the code of an error reply. A script or a proxy may reply with
// any text, whose first word is not fit for a metric.
var errorCode = regexp.MustCompile(`^[A-Z]{2,20}$`)

// errorAttributes classifies err into few values, so that metrics can carry them.
// The first is error.type.
func errorAttributes(err error) []attribute.KeyValue {
	if err == nil {
		return nil
	}
	if reply, ok := errors.AsType[redis.Error](err); ok {
		if code, _, _ := strings.Cut(reply.Error(), " "); errorCode.MatchString(code) {
			return []attribute.KeyValue{semconv.ErrorTypeKey.String(code), semconv.DBResponseStatusCode(code)}
		}
	}
	return []attribute.KeyValue{semconv.ErrorTypeKey.String(errorType(err))}
}

func errorType(err error) string {
	switch netErr, isNet := errors.AsType[net.Error](err); {
	case errors.Is(err, redisbatch.ErrShed):
		return "shed"
	case errors.Is(err, redisbatch.ErrSkipped):
		return "skipped"
	case errors.Is(err, context.Canceled):
		return "canceled"
	case isNet && netErr.Timeout(), errors.Is(err, context.DeadlineExceeded):
		return "timeout"
	case isNet || errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF):
		return "connection"
	case errors.Is(err, redis.ErrClosed):
		return "closed"
	case errors.Is(err, redisbatch.ErrMoved):
		return "moved"
	case errors.Is(err, redisbatch.ErrInvalid):
		return "invalid"
	}
	return semconv.ErrorTypeOther.Value.AsString()
}
