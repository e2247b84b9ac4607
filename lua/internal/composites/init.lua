--- Defines the built-in composites.
require("moth.internal.composites.shapes")
require("moth.internal.composites.copies")
require("moth.internal.composites.reductions")
require("moth.internal.composites.products")
require("moth.internal.composites.distances")
require("moth.internal.composites.random")
require("moth.internal.composites.overloads")
require("moth.internal.composites.networks")
