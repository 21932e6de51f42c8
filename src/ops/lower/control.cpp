// Ferrule's own operators, in which capture writes `item`, `cond` and `while_loop`.
#include "ops/lower/control.h"

#include "ops/table.h"

namespace ferrule::ops {
namespace {

Lowering effect(void (*perform)(Call&)) {
  return [perform](Call& call) {
    perform(call);
    return std::vector<Tensor>();
  };
}

Value truth(Call& call, Call::Name name) {
  const Tensor flag = call.tensor(name, DType::Bool);
  call.require(product(flag.sizes()) == 1, "a condition has one element");
  return flag.reshape({}).value();
}

int cellOf(Call& call) {
  const int64_t cell = call.integer("cell");
  call.require(cell >= 0 && cell < kMostCells, "the cell's number is out of range");
  return static_cast<int>(cell);
}

void measure(Call& call) { call.measure(call.tensor("value"), call.size("size")); }

void assume(Call& call) {
  const std::string problem = call.text("problem");
  call.builder().assume(call.size("margin"), problem);
}

void begin(Call& call) { call.builder().begin(truth(call, "condition")); }

void end(Call& call) { call.builder().end(truth(call, "repeat")); }

void assign(Call& call) { call.builder().assign(cellOf(call), call.tensor("value").value()); }

Tensor readCell(Call& call) {
  return {call.builder(), call.builder().read(cellOf(call), {call.dtype(), call.sizes()})};
}

}  // namespace

void addControl(OperatorTable& table) {
  table.add("ferrule.measure", effect(measure));
  table.add("ferrule.assume", effect(assume));
  table.add("ferrule.begin", effect(begin));
  table.add("ferrule.end", effect(end));
  table.add("ferrule.assign", effect(assign));
  table.add("ferrule.read", readCell);
}

}  // namespace ferrule::ops
