package balancer_test

import (
	"fmt"

	"github.com/apilb/apilb/pkg/balancer"
)

// Nearness counts only among the healthiest servers.
func ExamplePicker() {
	endpoints := []balancer.Endpoint{
		{Name: "on my node", Node: "cp-1", Zone: "a", Health: balancer.Unhealthy},
		{Name: "in my zone", Node: "cp-2", Zone: "a"},
		{Name: "far away", Node: "cp-3", Zone: "b"},
	}
	picker := balancer.NewPicker(endpoints, balancer.AffinityLocal, balancer.Client{ID: "scheduler", Node: "cp-1", Zone: "a"})

	first, _ := picker.Pick(balancer.Request{})
	second, _ := picker.Pick(balancer.Request{Skip: func(i int) bool { return i == first }})
	fmt.Println(endpoints[first].Name, "and then", endpoints[second].Name)
	// Output: in my zone and then far away
}
