// The grpc-go peer: a Probe server, and a client that obeys the runner.
package main

import (
	"context"
	"encoding/base64"
	"encoding/json"
	"io"
	"log"
	"net"
	"os"
	"path"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/golang/protobuf/proto"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/encoding/gzip"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
)

// The messages are declared here because this grpc-go's generator refuses proto3's `optional`.
type task struct {
	WaitMs  uint64 `protobuf:"varint,1,opt,name=wait_ms,proto3"`
	Count   uint64 `protobuf:"varint,2,opt,name=count,proto3"`
	Payload []byte `protobuf:"bytes,3,opt,name=payload,proto3"`
}

type reply struct {
	Count   uint64 `protobuf:"varint,2,opt,name=count,proto3"`
	Payload []byte `protobuf:"bytes,3,opt,name=payload,proto3"`
}

func (t *task) Reset()          { *t = task{} }
func (t *task) String() string  { return proto.CompactTextString(t) }
func (*task) ProtoMessage()     {}
func (r *reply) Reset()         { *r = reply{} }
func (r *reply) String() string { return proto.CompactTextString(r) }
func (*reply) ProtoMessage()    {}

type order struct {
	Order, ID, Target, Method string
	Path, Gzip                string
	BudgetMs                  *int64 `json:"budget_ms"`
	WaitMs                    uint64 `json:"wait_ms"`
	Count                     uint64
	Sizes                     []int
	InTurns                   bool `json:"in_turns"`
	HoldOpen                  bool `json:"hold_open"`
	Metadata                  map[string]string
}

const echoInitial, echoTrailing = "x-grpc-test-echo-initial", "x-grpc-test-echo-trailing-bin"

type fields map[string]any

var stdout sync.Mutex

func report(event string, line fields) {
	line["event"] = event
	stdout.Lock()
	defer stdout.Unlock()
	must(json.NewEncoder(os.Stdout).Encode(line))
}

func must(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

func handle(_ any, stream grpc.ServerStream) error {
	incoming, _ := metadata.FromIncomingContext(stream.Context())
	id := incoming.Get("x-call-id")[0]
	started := fields{"id": id}
	if deadline, ok := stream.Context().Deadline(); ok {
		started["budget_ms"] = time.Until(deadline).Seconds() * 1000
	}
	report("started", started)
	method, _ := grpc.MethodFromServerStream(stream)
	if values := incoming.Get(echoInitial); values != nil {
		must(stream.SetHeader(metadata.MD{echoInitial: values}))
	}
	if values := incoming.Get(echoTrailing); values != nil {
		stream.SetTrailer(metadata.MD{echoTrailing: values})
	}
	err := work(id, path.Base(method), incoming, stream)
	report("ended", fields{"id": id, "finished": err == nil})
	return err
}

func work(id, method string, incoming metadata.MD, stream grpc.ServerStream) error {
	replySizes := strings.Fields(strings.Join(incoming.Get("x-reply-sizes"), " "))
	nextReply := func() *reply {
		if len(replySizes) == 0 {
			return &reply{}
		}
		size, err := strconv.Atoi(replySizes[0])
		must(err)
		replySizes = replySizes[1:]
		return &reply{Payload: make([]byte, size)}
	}
	for received := uint64(0); ; received++ {
		var next task
		if err := stream.RecvMsg(&next); err == io.EOF && method == "Upload" {
			return stream.SendMsg(&reply{Count: received})
		} else if err == io.EOF {
			return nil
		} else if err != nil {
			return err
		}
		report("received", fields{"id": id, "size": len(next.Payload)})
		if message := incoming.Get("x-fail-with-bin"); message != nil {
			return status.Error(codes.Unknown, message[0])
		}
		rounds := uint64(1)
		if method == "Download" {
			rounds = next.Count
		}
		for ; rounds > 0; rounds-- {
			select {
			case <-time.After(time.Duration(next.WaitMs) * time.Millisecond):
			case <-stream.Context().Done():
				return status.FromContextError(stream.Context().Err()).Err()
			}
			if method != "Upload" {
				if err := stream.SendMsg(nextReply()); err != nil {
					return err
				}
			}
		}
	}
}

func describe(method string) grpc.StreamDesc {
	return grpc.StreamDesc{
		StreamName:    method,
		Handler:       handle,
		ClientStreams: method == "Upload" || method == "Chat",
		ServerStreams: method == "Download" || method == "Chat",
	}
}

func outgoing(o order) metadata.MD {
	pairs := metadata.New(o.Metadata)
	for name, values := range pairs {
		if strings.HasSuffix(name, "-bin") {
			decoded, err := base64.StdEncoding.DecodeString(values[0])
			must(err)
			values[0] = string(decoded)
		}
	}
	return pairs
}

// call adds the metadata that came back to line.
func call(ctx context.Context, connection *grpc.ClientConn, o order, line fields) error {
	if o.BudgetMs != nil {
		var release context.CancelFunc
		ctx, release = context.WithTimeout(ctx, time.Duration(*o.BudgetMs)*time.Millisecond)
		defer release()
	}
	if o.Path == "" {
		o.Path = "/probe.Probe/" + o.Method
	}
	var options []grpc.CallOption
	if o.Gzip != "" {
		options = append(options, grpc.UseCompressor(gzip.Name))
	}
	shape := describe(o.Method)
	stream, err := connection.NewStream(metadata.NewOutgoingContext(ctx, outgoing(o)), &shape, o.Path, options...)
	if err != nil {
		return err
	}
	receive := func() error {
		var next reply
		err := stream.RecvMsg(&next)
		if err == nil {
			report("reply", fields{"id": o.ID, "size": len(next.Payload)})
		}
		return err
	}
	for _, size := range o.Sizes {
		// A failed send shows its status on the next receive.
		if stream.SendMsg(&task{WaitMs: o.WaitMs, Count: o.Count, Payload: make([]byte, size)}) != nil {
			break
		}
		if o.InTurns {
			if err := receive(); err != nil {
				return err
			}
		}
	}
	if !o.HoldOpen {
		must(stream.CloseSend())
	}
	for err == nil {
		err = receive()
	}
	if err != io.EOF {
		return err
	}
	initial, err := stream.Header()
	for _, value := range initial.Get(echoInitial) {
		line["initial"] = value
	}
	for _, value := range stream.Trailer().Get(echoTrailing) {
		line["trailing"] = base64.StdEncoding.EncodeToString([]byte(value))
	}
	return err
}

func main() {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	must(err)
	service := grpc.ServiceDesc{ServiceName: "probe.Probe", HandlerType: (*any)(nil)}
	for _, method := range []string{"Unary", "Download", "Upload", "Chat"} {
		service.Streams = append(service.Streams, describe(method))
	}
	server := grpc.NewServer()
	server.RegisterService(&service, struct{}{})
	go func() { must(server.Serve(listener)) }()
	report("listening", fields{"port": listener.Addr().(*net.TCPAddr).Port})

	connections := map[string]*grpc.ClientConn{}
	cancels := map[string]context.CancelFunc{}
	for orders := json.NewDecoder(os.Stdin); orders.More(); {
		var o order
		must(orders.Decode(&o))
		if o.Order == "cancel" {
			cancels[o.ID]()
			continue
		}
		if connections[o.Target] == nil {
			connections[o.Target], err = grpc.Dial(o.Target, grpc.WithInsecure())
			must(err)
		}
		var ctx context.Context
		ctx, cancels[o.ID] = context.WithCancel(context.Background())
		go func(connection *grpc.ClientConn) {
			line := fields{"id": o.ID}
			result := status.Convert(call(ctx, connection, o, line))
			line["code"], line["message"] = result.Code(), result.Message()
			report("status", line)
		}(connections[o.Target])
	}
}
