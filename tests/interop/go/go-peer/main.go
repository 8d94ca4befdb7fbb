// A grpc-go caller and backend with no guard. Messages are raw bytes, so it needs no generated code.
package main

import (
	"context"
	"encoding/json"
	"flag"
	"fmt"
	"log"
	"net"
	"os"
	"strconv"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
)

var (
	target  = flag.String("target", "", "the server to call, or to pass calls on to")
	method  = flag.String("method", "", "call this method; without it, serve")
	timeout = flag.Duration("timeout", 0, "the call's timeout")
	config  = flag.String("service-config", "{}", "gRPC's own retry policy")
	body    = flag.String("body", "", "the request")
	stamp   = flag.Duration("absolute", 0, "send x-request-deadline this far from now")
)

type raw struct{}

func (raw) Name() string                  { return "proto" }
func (raw) Marshal(v any) ([]byte, error) { return *v.(*[]byte), nil }
func (raw) Unmarshal(data []byte, v any) error {
	*v.(*[]byte) = append([]byte(nil), data...)
	return nil
}

// A request may be a script in JSON: the first Failures attempts end with Code and Trailers.
type script struct {
	Failures int
	Code     codes.Code
	Trailers map[string]string
	Hang     bool
}

func must[T any](value T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return value
}

func say(facts map[string]any) { fmt.Println(string(must(json.Marshal(facts)))) }

func dial() *grpc.ClientConn {
	return must(grpc.NewClient(*target,
		grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithDefaultServiceConfig(*config),
		grpc.WithDefaultCallOptions(grpc.ForceCodec(raw{}))))
}

func call() {
	ctx := context.Background()
	if *timeout > 0 {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, *timeout)
		defer cancel()
	}
	if *stamp != 0 {
		micros := strconv.FormatInt(time.Now().Add(*stamp).UnixMicro(), 10)
		ctx = metadata.AppendToOutgoingContext(ctx, "x-request-deadline", micros)
	}
	request, response, trailers := []byte(*body), []byte{}, metadata.MD{}
	ended := status.Convert(dial().Invoke(ctx, *method, &request, &response, grpc.Trailer(&trailers)))
	say(map[string]any{"code": ended.Code().String(), "response": string(response), "trailers": trailers})
}

// Prints one line for each attempt that it gets.
func handle(next *grpc.ClientConn, stream grpc.ServerStream) error {
	var request []byte
	if err := stream.RecvMsg(&request); err != nil {
		return err
	}
	ctx := stream.Context()
	sent, _ := metadata.FromIncomingContext(ctx)
	facts := map[string]any{"metadata": sent, "at": float64(time.Now().UnixMicro()) / 1e6, "left": nil}
	if at, ok := ctx.Deadline(); ok {
		facts["left"] = time.Until(at).Seconds()
	}
	say(facts)
	if next != nil {
		name, _ := grpc.MethodFromServerStream(stream)
		var response []byte
		if err := next.Invoke(ctx, name, &request, &response); err != nil {
			return err
		}
		return stream.SendMsg(&response)
	}
	var plan script
	_ = json.Unmarshal(request, &plan)
	before := 0
	if values := sent.Get("x-request-attempt"); len(values) > 0 {
		before = must(strconv.Atoi(values[0]))
	}
	if plan.Hang {
		<-ctx.Done()
		say(map[string]any{"ended": true})
		return status.FromContextError(ctx.Err()).Err()
	}
	if before < plan.Failures {
		stream.SetTrailer(metadata.New(plan.Trailers))
		return status.Error(plan.Code, "as scripted")
	}
	return stream.SendMsg(&request)
}

func serve() {
	var next *grpc.ClientConn
	if *target != "" {
		next = dial()
	}
	listener := must(net.Listen("tcp", "127.0.0.1:0"))
	say(map[string]any{"address": listener.Addr().String()})
	go func() { // ends with the test that started it
		_, _ = os.Stdin.Read(make([]byte, 1))
		os.Exit(0)
	}()
	handler := func(_ any, stream grpc.ServerStream) error { return handle(next, stream) }
	log.Fatal(grpc.NewServer(grpc.ForceServerCodec(raw{}), grpc.UnknownServiceHandler(handler)).Serve(listener))
}

func main() {
	flag.Parse()
	if *method == "" {
		serve()
	} else {
		call()
	}
}
