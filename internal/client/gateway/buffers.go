package gateway

import "sync"

// A watch keeps its buffer while it waits, which is nearly always.
var smallBuffers, largeBuffers = &buffers{size: 2 << 10}, &buffers{size: 32 << 10}

// buffers implements httputil.BufferPool.
type buffers struct {
	size int
	free sync.Pool
}

func (b *buffers) Get() []byte {
	if buffer, found := b.free.Get().(*[]byte); found {
		return *buffer
	}
	return make([]byte, b.size)
}

func (b *buffers) Put(buffer []byte) { b.free.Put(&buffer) }
