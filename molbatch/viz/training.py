from molbatch.viz.model_plots import learning_curves as learning_curves  # SHIM
