package budget

import "testing"

func spendAll(b *Budget) (spent int) {
	for b.Spend() {
		spent++
	}
	return spent
}

func TestABurstAndThenFourPercent(t *testing.T) {
	var b Budget
	for range 1000 {
		b.Earn()
	}
	if got := spendAll(&b); got != 4 {
		t.Errorf("a calm time saved up for %d", got)
	}
	spent := 0
	for range 1000 {
		b.Earn()
		spent += spendAll(&b)
	}
	if spent != 40 {
		t.Errorf("1,000 calls paid for %d", spent)
	}
	b.Settle(42, false)
	if b.Spend() || !b.Pending() {
		t.Error("requests that did not help were refunded, or the last two are not pending")
	}
	b.Settle(2, true)
	if b.Pending() {
		t.Error("a refund is pending after all were settled")
	}
	if spendAll(&b) != 2 {
		t.Error("two refunds did not pay for two")
	}
}
