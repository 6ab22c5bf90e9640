// Streams a chat from a pelton server, cancels a second one, and shows the error of a third.
package main

//go:generate protoc -I ../../protos --go_out=. --go_opt=module=pelton/clients/go pelton/v1/common.proto pelton/v1/text.proto
//go:generate protoc -I ../../protos --go-grpc_out=. --go-grpc_opt=module=pelton/clients/go pelton/v1/text.proto

import (
	"context"
	"flag"
	"fmt"
	"io"
	"log"
	"os"

	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	pb "pelton/clients/go/peltonv1"
)

// chat calls onPiece with each piece of the answer. Cancelling ctx frees the request in the server.
func chat(ctx context.Context, client pb.TextServiceClient, question string,
	params *pb.SamplingParams, onPiece func(*pb.GenerateResponse)) error {
	messages := []*pb.ChatMessage{{Role: "user", Content: question}}
	stream, err := client.Generate(ctx, &pb.GenerateRequest{
		Input:  &pb.GenerateRequest_Chat{Chat: &pb.Chat{Messages: messages}},
		Params: params,
	})
	if err != nil {
		return err
	}
	for {
		piece, err := stream.Recv()
		if err == io.EOF {
			return nil
		} else if err != nil {
			return err
		}
		onPiece(piece)
	}
}

func main() {
	address := flag.String("address", "127.0.0.1:50051", "the server's HOST:PORT")
	question := flag.String("question", "What is the capital of France?", "what to ask")
	flag.Parse()

	connection, err := grpc.Dial(*address, grpc.WithInsecure())
	if err != nil {
		log.Fatal(err)
	}
	defer connection.Close()
	client := pb.NewTextServiceClient(connection)
	ctx := context.Background()
	if key := os.Getenv("PELTON_API_KEY"); key != "" {
		ctx = metadata.AppendToOutgoingContext(ctx, "authorization", "Bearer "+key)
	}

	greedy := &pb.SamplingParams{MaxTokens: proto.Uint32(64), Temperature: proto.Float32(0)}
	err = chat(ctx, client, *question, greedy, func(piece *pb.GenerateResponse) {
		fmt.Print(piece.Text)
		if end := piece.End; end != nil {
			fmt.Printf("\n[%s after %d tokens]\n", end.Reason, end.Usage.CompletionTokens)
		}
	})
	if err != nil {
		log.Fatal(err)
	}

	impatient, cancel := context.WithCancel(ctx)
	defer cancel()
	endless := &pb.SamplingParams{IgnoreEos: true}
	err = chat(impatient, client, *question, endless, func(*pb.GenerateResponse) { cancel() })
	fmt.Println("Cancelling after the first piece:", status.Code(err))

	invalid := &pb.SamplingParams{TopP: proto.Float32(2)}
	refusal := status.Convert(chat(ctx, client, *question, invalid, func(*pb.GenerateResponse) {}))
	fmt.Printf("Asking for top_p 2: %s: %s\n", refusal.Code(), refusal.Message())
}
