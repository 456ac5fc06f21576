// Package logging sets up the programs' logs.
package logging

import (
	"fmt"
	"io"
	"strings"

	"github.com/go-logr/logr"
	"github.com/go-logr/zapr"
	"github.com/spf13/pflag"
	"go.uber.org/zap"
	"go.uber.org/zap/zapcore"
	"k8s.io/klog/v2"
)

// maxVerbosity stays below 8, from which client-go logs request bodies: a TokenReview's holds a token.
const maxVerbosity = 6

// Options are the logging flags.
type Options struct {
	format    string
	verbosity int8
}

// AddFlags adds --logging-format and -v.
func (o *Options) AddFlags(flags *pflag.FlagSet) {
	flags.StringVar(&o.format, "logging-format", "text", "Format of the log: text or json.")
	flags.Int8VarP(&o.verbosity, "v", "v", 0, "Verbosity of the log, from 0 to 6.")
}

// New returns a zap logger, and makes client-go use it too.
func (o *Options) New(out io.Writer) (logr.Logger, error) {
	config := zap.NewProductionEncoderConfig()
	config.EncodeTime = zapcore.ISO8601TimeEncoder
	config.EncodeDuration = zapcore.StringDurationEncoder
	var encoder zapcore.Encoder
	switch strings.ToLower(o.format) {
	case "text":
		encoder = zapcore.NewConsoleEncoder(config)
	case "json":
		encoder = zapcore.NewJSONEncoder(config)
	default:
		return logr.Logger{}, fmt.Errorf("--logging-format: unknown format %q: choose text or json", o.format)
	}
	log := zapr.NewLogger(zap.New(zapcore.NewCore(encoder, zapcore.Lock(zapcore.AddSync(out)), zapcore.Level(-min(max(o.verbosity, 0), maxVerbosity)))))
	klog.SetLoggerWithOptions(log, klog.ContextualLogger(true))
	return log, nil
}
