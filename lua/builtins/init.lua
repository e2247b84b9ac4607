--- Defines the built-in composites.
require("moth.builtins.shapes")
require("moth.builtins.copies")
require("moth.builtins.reductions")
require("moth.builtins.products")
require("moth.builtins.distances")
require("moth.builtins.random")
require("moth.builtins.overloads")
require("moth.builtins.networks")
