package main

import (
	"fmt"
	"os"
)

// cpuTime is the machine's CPU time so far, in ticks. Stolen time is what the
// host of a virtual machine gave to others.
type cpuTime struct{ total, stolen float64 }

// readCPU returns zero if the kernel does not say.
func readCPU() cpuTime {
	text, err := os.ReadFile("/proc/stat")
	var user, nice, system, idle, waiting, irq, softIRQ, stolen float64
	if err == nil {
		_, err = fmt.Sscanf(string(text), "cpu %f %f %f %f %f %f %f %f", &user, &nice, &system, &idle, &waiting, &irq, &softIRQ, &stolen)
	}
	if err != nil {
		return cpuTime{}
	}
	return cpuTime{user + nice + system + idle + waiting + irq + softIRQ + stolen, stolen}
}

func (c cpuTime) stolenSince(before cpuTime) float64 {
	return (c.stolen - before.stolen) / max(c.total-before.total, 1)
}
