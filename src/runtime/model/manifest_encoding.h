// The order in which a manifest's fields are stored.
#pragma once

#include "runtime/encoding.h"
#include "runtime/model/manifest.h"

namespace ferrule::runtime {

void fields(auto& io, Is<Section> auto& x) { io(x.offset, x.bytes, x.checksum); }
void fields(auto& io, Is<Port> auto& x) { io(x.name, x.type, x.sizes, x.written); }
void fields(auto& io, Is<StoredTensor> auto& x) {
  io(x.names, x.type, x.sizes, x.strides, x.reserved, x.data);
}
void fields(auto& io, Is<StoredPacking> auto& x) { io(x.key, x.data); }
void fields(auto& io, Is<Fact> auto& x) { io(x.kind, x.tensor, x.position); }
void fields(auto& io, Is<Feed> auto& x) { io(x.kind, x.index); }
void fields(auto& io, Is<Result> auto& x) {
  io(x.kind, x.index, x.type, x.sizes, x.strides, x.byteOffset);
}
void fields(auto& io, Is<Code> auto& x) { io(x.isa, x.program); }
void fields(auto& io, Is<Variant> auto& x) {
  io(x.graph, x.code, x.facts, x.sizes, x.guards, x.feeds, x.results, x.takesCopies);
}
void fields(auto& io, Is<Manifest> auto& x) {
  io(x.producer, x.inputs, x.outputs, x.state, x.weights, x.packings, x.variants, x.python);
}

}  // namespace ferrule::runtime
