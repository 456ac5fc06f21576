package session

// generation is how many keys a recent is sure to keep. It holds at most twice as many.
const generation = 2048

// recent is a map that forgets the keys which have not been used for longest. The zero value is empty.
// Whatever a session forgets costs it a request, and never a wrong answer.
type recent[K comparable, V any] struct{ young, old map[K]V }

func (r *recent[K, V]) get(key K) (value V, found bool) {
	value, found = r.young[key]
	if found {
		return value, true
	}
	value, found = r.old[key]
	if found {
		r.put(key, value)
	}
	return value, found
}

func (r *recent[K, V]) put(key K, value V) {
	if r.young == nil || len(r.young) >= generation {
		r.young, r.old = map[K]V{}, r.young
	}
	r.young[key] = value
}

func (r *recent[K, V]) remove(key K) {
	delete(r.young, key)
	delete(r.old, key)
}
