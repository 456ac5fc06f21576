// Command balanced is the command plain, with clientlb.
package main

import (
	"context"
	"log"

	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"

	"github.com/apilb/apilb/clientlb"
)

func main() {
	config, err := clientcmd.BuildConfigFromFlags("", clientcmd.RecommendedHomeFile)
	if err != nil {
		log.Fatal(err)
	}
	balancer, err := clientlb.New(context.Background(), config, clientlb.Options{})
	if err != nil {
		log.Fatal(err)
	}
	log.Print(rest.HTTPClientFor(balancer.Config()))
}
