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
	b.Refund(2)
	if spendAll(&b) != 2 {
		t.Error("two refunds did not pay for two")
	}
}
