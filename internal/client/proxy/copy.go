package proxy

import (
	"io"
	"sync"
)

// Most connections are idle watches. So each waits with a small buffer, and borrows a large one when that fills.
const smallBuffer, largeBuffer = 1 << 10, 32 << 10

var buffers = sync.Pool{New: func() any { return new([largeBuffer]byte) }}

// copyBytes copies until an error, which is io.EOF at a clean end. (io.Copy
// would not tell of progress, and holds a pipe or a large buffer while it waits.)
func copyBytes(to io.Writer, from io.Reader, moved func(bytes int)) (err error) {
	pass := func(buffer []byte) (filled bool) {
		var n int
		if n, err = from.Read(buffer); err == nil {
			// First, or an answer could be told of before its request.
			moved(n)
			_, err = to.Write(buffer[:n])
		}
		return n == len(buffer) && err == nil
	}
	for small := make([]byte, smallBuffer); err == nil; {
		if pass(small) {
			large := buffers.Get().(*[largeBuffer]byte)
			for more := true; more; {
				more = pass(large[:])
			}
			buffers.Put(large)
		}
	}
	return err
}
