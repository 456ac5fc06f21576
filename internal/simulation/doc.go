// Package simulation holds only tests. They run the real transport, proxy and
// prober, over real TLS and HTTP/2, against modelled apiservers on a simulated
// network and clock. "make simulate" runs them at length, and prints the figures.
package simulation
