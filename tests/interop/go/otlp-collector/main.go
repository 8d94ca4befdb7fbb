// The OpenTelemetry Collector's own OTLP receiver, joined to its Prometheus exporter.
// Spans are printed as OTLP JSON, one batch a line.
package main

import (
	"context"
	"flag"
	"fmt"
	"log"
	"os"

	"github.com/open-telemetry/opentelemetry-collector-contrib/exporter/prometheusexporter"
	"go.opentelemetry.io/collector/component"
	"go.opentelemetry.io/collector/component/componenttest"
	"go.opentelemetry.io/collector/confmap"
	"go.opentelemetry.io/collector/consumer"
	"go.opentelemetry.io/collector/exporter"
	"go.opentelemetry.io/collector/pdata/ptrace"
	"go.opentelemetry.io/collector/receiver"
	"go.opentelemetry.io/collector/receiver/otlpreceiver"
)

type settings = map[string]any

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

func must[T any](value T, err error) T {
	check(err)
	return value
}

func configured(factory component.Factory, given settings) component.Config {
	config := factory.CreateDefaultConfig()
	check(confmap.NewFromStringMap(given).Unmarshal(config))
	return config
}

func printSpans(_ context.Context, traces ptrace.Traces) error {
	_, err := fmt.Println(string(must((&ptrace.JSONMarshaler{}).MarshalTraces(traces))))
	return err
}

func main() {
	grpc := flag.String("grpc", "", "the address for OTLP over gRPC")
	http := flag.String("http", "", "the address for OTLP over HTTP")
	scrape := flag.String("scrape", "", "the address for Prometheus to scrape")
	flag.Parse()
	ctx, host, own := context.Background(), componenttest.NewNopHost(), componenttest.NewNopTelemetrySettings()

	out := prometheusexporter.NewFactory()
	outSettings := exporter.Settings{ID: component.NewID(out.Type()), TelemetrySettings: own}
	metrics := must(out.CreateMetrics(ctx, outSettings, configured(out, settings{"endpoint": *scrape})))
	check(metrics.Start(ctx, host))

	in := otlpreceiver.NewFactory()
	inSettings := receiver.Settings{ID: component.NewID(in.Type()), TelemetrySettings: own}
	protocols := settings{"grpc": settings{"endpoint": *grpc}, "http": settings{"endpoint": *http}}
	config := configured(in, settings{"protocols": protocols})
	must(in.CreateTraces(ctx, inSettings, config, must(consumer.NewTraces(printSpans))))
	check(must(in.CreateMetrics(ctx, inSettings, config, metrics)).Start(ctx, host))

	_, _ = os.Stdin.Read(make([]byte, 1)) // ends with the test that started it
}
