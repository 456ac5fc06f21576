//go:build !unix

package node

func inodeOf(string) uint64 { return 0 }
