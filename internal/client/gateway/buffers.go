package gateway

import "sync"

const bufferSize = 32 << 10

var freeBuffers = sync.Pool{New: func() any { return new([bufferSize]byte) }}

// buffers implements httputil.BufferPool.
type buffers struct{}

func (buffers) Get() []byte       { return freeBuffers.Get().(*[bufferSize]byte)[:] }
func (buffers) Put(buffer []byte) { freeBuffers.Put((*[bufferSize]byte)(buffer)) }
