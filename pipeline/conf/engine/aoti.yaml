name: aoti
device: auto # cpu or cuda; auto is cuda if there is a GPU
